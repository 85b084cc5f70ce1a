"""A dry run puts this folder on PYTHONPATH, so that it reaches every Python below a shell script too."""
