"""Comparisons. Imports go one way: `papers` uses `reporting`, which uses `running`, which uses `config`."""
