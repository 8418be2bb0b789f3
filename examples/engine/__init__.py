"""A small expert-parallel engine that resizes while it serves. See docs/engine.md."""
