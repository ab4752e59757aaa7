"""The passes. Each is an xDSL `ModulePass` that runs alone."""
