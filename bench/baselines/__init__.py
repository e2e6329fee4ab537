"""lpem's jobs as a careful user would do them without it. Nothing here imports lpem."""
