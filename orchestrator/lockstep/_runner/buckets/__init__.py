"""Plans how an engine that compiles for one shape serves a mix."""
