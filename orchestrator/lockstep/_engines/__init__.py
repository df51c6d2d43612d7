"""The engines that exist, and the syntax that names one as a backend."""
