"""Network definitions. They know nothing of files or configs."""
