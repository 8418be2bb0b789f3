"""Manifests, compose files, recipes, runbooks and launchers, read from files."""

import json
import textwrap

import pytest
import yaml

from eeexec import read_deployment
from eeplan import PlanError, deployment

MODEL = "Qwen/Qwen3-30B-A3B"
SGLANG = f"sglang serve --model-path {MODEL} --disaggregation-mode"


def connector(role, name="NixlConnector", **more):
    return json.dumps({"kv_connector": name, "kv_role": f"kv_{role}", **more})


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Writes the files, and checks the first `given` of them, or all."""
    monkeypatch.chdir(tmp_path)

    def read(files, given=None, **options):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            text = textwrap.dedent(content) if isinstance(content, str) else yaml.safe_dump(content, sort_keys=False)
            (tmp_path / name).write_text(text)
        return deployment.check(read_deployment(list(files)[:given], **options))

    return read


def column(report, *names):
    return [tuple(server[name] for name in names) for server in report.deployment.records()]


def complaints(report):
    return [finding.message for finding in report.findings if finding.severity != "note"]


def pod(*containers):
    return {"spec": {"template": {"spec": {"containers": list(containers)}}}}


def test_containers_are_found_in_any_kind_and_each_pod_is_a_machine(read):
    listed = {"image": "a", "command": ["python3", "-m", "sglang.launch_server"], "args": []}
    listed["args"] = ["--model-path", MODEL, "--disaggregation-mode", "prefill", "--tp", 4]
    scripted = {
        "image": "a",
        "command": ["sh", "-c"],
        "args": [f"ulimit -n 9\n{SGLANG} decode --tp $(TP) --pp-size $PP"],
    }
    scripted["env"] = [{"name": "TP", "value": "2"}, {"name": "PP", "value": "1"}]
    sidecar = {"image": "vllm/router", "args": ["--port", "30000"]}
    report = read({"a.yaml": {"kind": "Anything", "roles": [pod(listed, sidecar), pod(scripted)]}})
    assert column(report, "role", "tp") == [("prefill", 4), ("decode", 2)]
    assert not complaints(report) and len(report.costs) == 1


def test_containers_of_one_pod_share_its_ports(read):
    containers = [{"command": f"{SGLANG} {side}".split()} for side in ("prefill", "decode")]
    (message,) = complaints(read({"a.yaml": pod(*containers)}))
    assert message.startswith("port clash: --port 30000")


def test_a_value_from_the_cluster_is_named_and_can_be_given(read):
    container = {"command": f"{SGLANG} prefill --tp $(TP)".split(), "env": [{"name": "TP", "valueFrom": {"a": 1}}]}
    assert "--set TP=VALUE" in complaints(read({"a.yaml": pod(container)}))[0]
    assert column(read({"a.yaml": pod(container)}, variables={"TP": "2"}), "tp") == [(2,)]


def test_a_config_map_gives_variables_and_scripts(read):
    script = f"{SGLANG} $1 --tp $TP"
    documents = [{"kind": "ConfigMap", "metadata": {"name": "c"}, "data": {"TP": "2", "run.sh": script}}]
    for side in ("prefill", "decode"):
        documents.append(pod({"command": ["bash", "/c/run.sh", side], "envFrom": [{"configMapRef": {"name": "c"}}]}))
    report = read({"a.yaml": yaml.safe_dump_all(documents)})
    assert column(report, "role", "tp") == [("prefill", 2), ("decode", 2)] and not complaints(report)


def test_a_group_of_pods_knows_its_size(read):
    flags = "--tp 8 --dist-init-addr $(LEADER):1 --nnodes $(LWS_GROUP_SIZE) --node-rank $(LWS_WORKER_INDEX)"
    group = {"size": 3, "workerTemplate": pod({"command": f"{SGLANG} null {flags}".split()})}
    (message,) = complaints(read({"a.yaml": {"spec": {"leaderWorkerTemplate": group}}}))
    assert "(--nnodes 3): it needs each node to have as many ranks" in message


def test_a_container_that_asks_for_too_few_devices(read):
    container = {"command": f"{SGLANG} null --tp 4".split(), "resources": {"limits": {"nvidia.com/gpu": "2"}}}
    assert complaints(read({"a.yaml": pod(container)}))[0].endswith("ask for 4 devices")


def test_compose_folds_lines_and_uses_the_images_entry_point(read):
    text = f"""
    services:
      a:
        image: vllm/vllm-openai:v0.35.0
        command: >
          --model {MODEL} -tp ${{TP:-3}}
          --kv-transfer-config '{connector("producer")}'
    """
    report = read({"compose.yaml": text})
    assert column(report, "where", "role", "tp") == [("compose.yaml:6", "prefill", 3)]
    assert "32 attention heads" in complaints(report)[0]


def test_llm_ds_chart_adds_the_sizes(read):
    def side(role, tensor):
        container = {"modelCommand": "vllmServe", "args": ["--kv-transfer-config", connector(role)]}
        return {"parallelism": {"tensor": tensor}, "containers": [container]}

    values = {"modelArtifacts": {"uri": f"hf://{MODEL}"}, "prefill": side("both", 1), "decode": side("both", 4)}
    assert column(read({"values.yaml": values}), "role", "tp") == [("prefill", 1), ("decode", 4)]


def test_a_config_file_is_found_beside_its_script_and_the_command_wins(read):
    files = {
        "x/run.sh": "vllm serve --config c.yaml -pp 2",
        "x/c.yaml": "tensor_parallel_size: 4\npipeline-parallel-size: 8",
    }
    assert column(read(files, given=1), "tp", "pp") == [(4, 2)]


def test_a_recipe_and_each_of_its_overrides(read):
    sides = {"prefill": {"page-size": 64, "tp-size": 2}, "decode": {"page-size": 64, "tp-size": 2}}
    recipe = {
        "base": {"model": {"path": MODEL}, "backend": {"sglang_config": sides}},
        "override_a": {"backend": {"sglang_config": {"decode": {"tp-size": None}}}},
        "zip_override_b": {"backend": {"sglang_config": {"decode": {"tp-size": [4], "page-size": [64, 16]}}}},
    }
    report = read({"a.yaml": recipe})
    decodes = [sizes for role, *sizes in column(report, "role", "tp", "block_size") if role == "decode"]
    assert decodes == [[2, 64], [1, 64], [4, 64], [4, 16]]
    (message,) = complaints(report)
    assert "equal page sizes" in message


def ascend_json(role, decode_tp=1):
    sizes = {"prefill": {"dp_size": 1, "tp_size": 4}, "decode": {"dp_size": 4, "tp_size": decode_tp}}
    return connector(role, "MooncakeConnectorV1", kv_connector_extra_config=sizes)


def test_a_recipe_with_a_template_for_each_node(read):
    ranked = ["--port", "$SERVER_PORT", "-dp", "${DP_SIZE}", "--data-parallel-rank", "${DP_RANK}"]
    environment = {"SERVER_PORT": "${PORT}", "ASCEND_RT_VISIBLE_DEVICES": "${VISIBLE_DEVICES}"}
    templates = [
        {
            "envs": environment,
            "server_cmd_template": [*flags, "-tp", "${TP_SIZE}", "--kv-transfer-config", ascend_json(role)],
        }
        for flags, role in (([], "producer"), (ranked, "consumer"), (ranked, "consumer"))
    ]
    decode = {"port_start": 7000, "dp_size": 4, "dp_size_local": 2}
    nodes = [{"tp_size": 4}, decode, decode | {"dp_rank_start": 2}]
    report = read({"a.yaml": {"model": MODEL, "config": nodes, "templates": templates}})
    assert column(report, "role", "tp", "dp") == [("prefill", 4, 1)] + [("decode", 1, 4)] * 4
    assert not complaints(report)
    nodes[2]["dp_rank_start"] = 1
    report = read({"a.yaml": {"model": MODEL, "config": nodes, "templates": templates}})
    assert "dp rank 1 of 4 is started twice" in complaints(report)[0]


def template(role, decode_tp=1):
    flags = "--port $2 -dp $3 --data-parallel-rank $4 --data-parallel-address $5 -tp $7"
    text = f"export ASCEND_RT_VISIBLE_DEVICES=$1\nvllm serve {MODEL} {flags} --kv-transfer-config '{{}}'"
    return text.replace("{}", ascend_json(role, decode_tp))


LAUNCHER = "python launch_online_dp.py --dp-address 192.0.2.1 --dp-size 4"


def test_the_launcher_runs_the_template_in_its_folder_for_each_rank(read):
    files = {"d/go.sh": f"{LAUNCHER} --tp-size 2", "d/run_dp_template.sh": template("consumer")}
    report = read(files, given=1)
    assert column(report, "tp", "dp") == [(2, 4)] * 4
    assert "use tp_size=2" in complaints(report)[0]


def test_a_comment_names_a_lines_template(read):
    lines = f"{LAUNCHER} --tp-size 2  # b.sh\n{LAUNCHER} --tp-size 1  # a.sh"
    report = read({"go.sh": lines, "a.sh": template("consumer", 2), "b.sh": template("consumer", 2)})
    assert set(column(report, "where", "tp")) == {("b.sh:2", 2), ("a.sh:2", 1)}


def test_lines_go_with_the_templates_that_have_their_sizes(read):
    lines = f"{LAUNCHER} --tp-size 2\n{LAUNCHER} --tp-size 1"
    report = read({"go.sh": lines, "a.sh": template("consumer", 1), "b.sh": template("consumer", 2)})
    assert set(column(report, "where", "tp")) == {("b.sh:2", 2), ("a.sh:2", 1)}


def test_templates_and_lines_that_were_pasted_into_one_script(read):
    parts = [template("consumer", 1), template("consumer", 2), f"{LAUNCHER} --tp-size 2", f"{LAUNCHER} --tp-size 1"]
    report = read({"all.sh": "\n".join(parts)})
    assert column(report, "where", "tp") == [("all.sh:4", 2)] * 4 + [("all.sh:2", 1)] * 4


def test_a_runbooks_sections_are_deployments_of_their_own(read):
    page = f"""
    It's a page, so this quote isn't closed.

    ```bash
    export TP=2
    ```
    # Small pages
    ```console
    $ {SGLANG} prefill --tp $TP --page-size 16 --port 1
    ```
    === "A tab"

        ```shell
        {SGLANG} decode --page-size 16 --port <port>
        ```
    # Large pages
    ```python
    print("{SGLANG} decode --tp 3")
    ```
    ```
    {SGLANG} prefill --page-size 64 --port 1 &
    {SGLANG} decode --page-size 64 --port 2
    ```
    """
    report = read({"a.md": page})
    assert column(report, "where", "tp") == [("a.md:9", 2), ("a.md:14", 1), ("a.md:21", 1), ("a.md:22", 1)]
    assert len(report.costs) == 2
    (message,) = complaints(report)
    assert message.endswith("pass --set port=VALUE")
    assert not complaints(read({"a.md": page}, variables={"port": "2"}))


@pytest.mark.parametrize("value", ["x", "N", "NODE_RANK", "<1_OR_2>", "<tp size>", "[tp]", "{{ .Values.tp }}", "xxx"])
def test_a_placeholder_is_no_error(read, value):
    report = read({"a.sh": f"vllm serve {MODEL} -tp {value}"})
    assert report.ok and column(report, "tp") == [(None,)] and complaints(report)


def test_dynamo_gives_its_workers_nixl(read):
    worker = f"python -m dynamo.vllm --model {MODEL}"
    report = read({"a.sh": f"{worker} --block-size 16 &\n{worker} --block-size 64 --is-prefill-worker"})
    assert column(report, "role", "connector") == [("decode", "NixlConnector"), ("prefill", "NixlConnector")]
    assert complaints(report)[0].endswith("use --block-size 64 on decode")


def test_the_served_folders_config_comes_before_its_name(read):
    config = {"model_type": "llama", "num_hidden_layers": 2, "num_attention_heads": 3, "hidden_size": 48}
    files = {"a.sh": "vllm serve ./DeepSeek-R1 -tp 3", "DeepSeek-R1/config.json": json.dumps(config)}
    assert not read({"b.sh": files["a.sh"]}).ok
    assert read(files, given=1).ok


BOMB = "a0: &a0 [x, x, x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 8}]\n" for n in range(20))


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("launch.py", "import os", "is Python, which is not read"),
        ("launch", "#!/usr/bin/env python\nvllm serve m", "is Python"),
        ("launch", "#!/bin/csh\nvllm serve m", "for another interpreter"),
        ("Dockerfile", "FROM a\nCMD vllm serve m", "is a Dockerfile"),
        ("vllm.service", "[Service]\nExecStart=vllm serve m", "is a systemd unit"),
        ("a.yaml", "a:\n  {{- if .Values.x }}\n  b: [", "is a template"),
        ("a.yaml", "a: [\nb", "is not YAML"),
        ("a.yaml", "a: !!python/name:os.getcwd ''", "is not YAML"),
        ("a.yaml", BOMB, "past a limit"),
        ("a.yaml", "a: &a [*a]", "inside its own anchor"),
        ("a.yaml", "[" * 100 + "]" * 100, "past a limit"),
        ("a.yaml", "kind: Service", "found 0 launches"),
        ("a.yaml", "config: [{dp_size_local: many}]\ntemplates: [{server_cmd_template: [a]}]", "dp_size_local is not"),
    ],
    ids=lambda value: value[:20],
)
def test_other_forms_are_refused_by_name(read, name, text, words):
    with pytest.raises(PlanError, match=words):
        read({name: text})


def test_read_scripts_does_not_take_yaml_for_shell():
    with pytest.raises(PlanError, match=r"is YAML, not a shell script; read it with eeexec\.read_deployment"):
        deployment.read_scripts({"a": "apiVersion: v1\ncommand: vllm serve m"})


@pytest.mark.parametrize(
    ("files", "options", "errors", "sizes"),
    [
        ("k8s_args_list.yaml", {}, "", [4, 2]),
        ("k8s_two_pods.yaml", {}, "", [4, 4]),
        ("folded_command.yaml", {}, "", [4, 4]),
        ("compose_image_only.yaml", {}, "impossible", [3]),
        ("config_file.sh", {}, "impossible", [3]),
        ("runbook.md", {}, "", [1, 1]),
        ("dynamo.sh", {}, "refused", [1, 1]),
        ("dp_launcher.sh dp_template_d.sh dp_template_p.sh", {}, "mismatch", [8, 8, 4, 4, 4, 4]),
        ("nixl_host_names_machine.sh", {}, "", [4, 4]),
        ("pick_my_node.sh", {}, "", [4, 4, 4]),
        ("role_then_exit.sh", {"variables": {"1": "prefill"}}, "", [4]),
        ("rank_zero_only.sh", {}, "refused", [4, 4]),
        ("model_names.sh", {}, "impossible", [7, 7]),
        ("nodes_disagree.sh", {}, "instance", [16, 16, 8]),
        ("typos.sh", {}, "script", [4, 4]),
    ],
)
def test_the_shared_deployments(shared, files, options, errors, sizes):
    report = deployment.check(read_deployment([shared / "deployments" / name for name in files.split()], **options))
    assert {finding.kind for finding in report.findings if finding.severity == "error"} == set(errors.split())
    assert [tp for (tp,) in column(report, "tp")] == sizes
