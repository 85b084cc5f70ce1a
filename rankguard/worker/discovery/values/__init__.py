"""Values of any type: telling their kinds, naming their places, and storing them."""
