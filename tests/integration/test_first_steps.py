COUNTER = """
    import remote

    @remote.remote_class
    class Counter:
        def add(self, a, b):
            return a + b

    remote.connect()
    print(Counter().add(1, 2))
"""


def test_a_script_runs_on_the_embedded_cluster(machine):
    result = machine.script(COUNTER)
    assert result.stdout == "3\n"
    assert result.stderr.startswith("xparl: started an embedded cluster") and result.stderr.count("\n") == 1
    assert machine.processes() == []


def test_the_same_script_finds_a_started_cluster(machine):
    address = machine.start("--cpu_num", 2)
    result = machine.script(COUNTER)
    assert result.stdout == "3\n"
    assert address in result.stderr
    assert [job["state"] for job in machine.status()["jobs"]] == ["succeeded"]
