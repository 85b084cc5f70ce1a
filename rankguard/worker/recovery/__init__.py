"""Where a rank gets its state in a recovery. worker/recovery_loop.py has the order of the stages."""
