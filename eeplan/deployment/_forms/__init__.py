"""The forms that are not shell scripts. Each is turned into the scripts that would do the same.

    _documents    YAML: finds containers (`_containers`) and recipes (`_recipes`) in it
    _runbook      the fenced blocks of a page
    _dp_launcher  vllm-ascend's launch_online_dp.py, which runs a template once for each rank

`eeexec` parses YAML and Markdown, and passes them on as plain data.
"""
