"""What the controller knows of hosts and ranks, and its orders to them."""
