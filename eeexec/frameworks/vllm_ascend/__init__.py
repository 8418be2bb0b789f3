"""Drop-in replacements for parts of vllm-ascend. Each is a module of its own, adopted by one import."""
