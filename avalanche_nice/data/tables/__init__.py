"""Tables: finding their layout, reading their cells, and encoding what is not a number."""
