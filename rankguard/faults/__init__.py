"""The kinds of fault, and how an exception, an exit or an Xid is classified as one of them."""
