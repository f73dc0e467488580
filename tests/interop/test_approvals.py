from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.harness import HEADERS
from tests.interop.clients import CLIENTS, call
from tests.proxy.office import Office, endings, held


@pytest.mark.parametrize("client", CLIENTS, ids=str)
def test_client_with_default_settings_is_held_and_then_succeeds(run_sidecar, sdk_server, collector, tmp_path, client):
    office = Office(collector, tmp_path)
    sidecar = run_sidecar(office.settings(sdk_server))
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(client.prepared(call("test_simple_text"), url=sidecar.url, headers=HEADERS))
        held(sidecar, 1)
        office.approve()
        (reply,) = running.result()
    assert reply["result"]["content"] == [{"type": "text", "text": "This is a simple text response for testing."}]
    assert endings(sidecar, 1) == ["ALLOWED"]
