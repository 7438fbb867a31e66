"""CSV files: finding their layout, reading their cells, and encoding their text columns."""
