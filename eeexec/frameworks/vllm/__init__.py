"""Plug-ins for vLLM. Each is a module of its own, so that using one loads no other."""
