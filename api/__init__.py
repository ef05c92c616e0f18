"""What users touch: the Python API and the command line."""
