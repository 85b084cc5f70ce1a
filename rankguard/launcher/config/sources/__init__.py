"""Where the values of options come from. `settings.py` takes each from the strongest source that has one."""
