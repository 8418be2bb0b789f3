"""A stand-in for a network whose kernels need a GPU. The config, pools, allocators and schedulers stay SGLang's.

A forward pass checks every cell that a kernel would read, and writes those that it would write, where SGLang's
kernels address them. A cell's bytes follow from the prompt's token, so a prompt repeats one token. The answer
repeats it too, or is `WRONG` once a cell is not what it should be.
"""
