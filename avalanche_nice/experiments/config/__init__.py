"""From a YAML file and the command line to planned runs."""
