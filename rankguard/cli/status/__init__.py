"""`rankguard status`: how a job stands, from its controller or else from its log."""
