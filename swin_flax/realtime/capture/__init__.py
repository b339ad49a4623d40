"""Frame capture from files, cameras and streams."""
