import pytest

from eeplan import Layout, PlanError, kv


def test_each_dp_rank_gets_ports_of_its_own():
    assert kv.plan_endpoints(Layout(tp=2), "h", 7000, dp_rank=3) == (("h", 7006), ("h", 7007))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"taken": [("127.0.0.1", 7003), ("127.0.0.1", 7005)]}, "rank 3 on localhost:7003.*use port=7006"),
        ({"hosts": ["a", "b", "c"]}, "use 2 or 4 hosts"),
        ({"hosts": []}, "lacks a name"),
        ({"port": 65533}, "use 65,532 or less"),
        ({"dp_rank": -1}, "dp_rank=-1"),
        ({"taken": [7000]}, r"not a list of \(host, port\)"),
    ],
)
def test_clashes_and_bad_input_are_refused(arguments, message):
    with pytest.raises(PlanError, match=message):
        kv.plan_endpoints(Layout(tp=4), **{"hosts": "localhost", "port": 7000} | arguments)


def test_the_same_port_on_another_host_is_no_clash():
    assert kv.plan_endpoints(Layout(), "a", 7000, taken=[("b", 7000)]) == (("a", 7000),)


def test_the_transfer_timeout():
    assert kv.transfer_timeout_ms({}) == 33_064
    assert kv.transfer_timeout_ms({"HCCL_RDMA_TIMEOUT": "10", "HCCL_RDMA_RETRY_CNT": "2"}) == 3008
    assert kv.transfer_timeout_ms({"ASCEND_TRANSFER_TIMEOUT": "500", "HCCL_RDMA_TIMEOUT": "10"}) == 500
    with pytest.raises(PlanError, match="HCCL_RDMA_TIMEOUT='soon'"):
        kv.transfer_timeout_ms({"HCCL_RDMA_TIMEOUT": "soon"})
