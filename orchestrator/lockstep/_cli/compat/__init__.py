"""The commands that replace MegEngine's and MMDeploy's own tools."""
