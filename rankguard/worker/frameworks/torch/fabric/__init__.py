"""Lightning Fabric: its loaders."""
