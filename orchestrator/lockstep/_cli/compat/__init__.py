"""These commands replace MegEngine's and MMDeploy's own tools."""
