import json
import os
from pathlib import Path

import pytest
from jupyter_client.manager import start_new_kernel

from rlm.hosts.jupyter import kernelspec

FOLDERS = ("JUPYTER_DATA_DIR", "JUPYTER_CONFIG_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")


@pytest.fixture(autouse=True)
def jupyter_home(project, tmp_path_factory, monkeypatch):
    for name in (*FOLDERS, "JUPYTERLAB_SETTINGS_DIR", "JUPYTERLAB_WORKSPACES_DIR"):
        monkeypatch.setenv(name, str(tmp_path_factory.mktemp("jupyter")))
    monkeypatch.delenv("JUPYTER_PATH", raising=False)
    offline = {
        "extension_manager": "readonly",
        "news_url": None,
        "check_for_updates_class": "jupyterlab.NeverCheckForUpdate",
    }
    config = Path(os.environ["JUPYTER_CONFIG_DIR"], "jupyter_server_config.json")
    # What a user's own settings may say, and rlm must not follow.
    elsewhere = str(tmp_path_factory.mktemp("elsewhere"))
    folders = {"root_dir": elsewhere, "preferred_dir": elsewhere}
    config.write_text(json.dumps({"LabApp": offline, "FileContentsManager": folders}))
    profile = Path(os.environ["IPYTHONDIR"], "profile_default")
    profile.mkdir()
    plain_kernel = {"IPKernelApp": {"kernel_class": "ipykernel.ipkernel.IPythonKernel"}}
    (profile / "ipython_config.json").write_text(json.dumps(plain_kernel))


class Notebook:
    """A front end's side of the `rlm` kernel."""

    def __init__(self):
        self.manager, self.client = start_new_kernel(kernel_name="rlm")

    def run(self, code, on_message=lambda message: None, **options):
        """The reply, and the type and content of each output."""
        outputs = []

        def hook(message):
            if message["msg_type"] not in ("status", "execute_input"):
                outputs.append((message["msg_type"], message["content"]))
                on_message(message)

        reply = self.client.execute_interactive(code, output_hook=hook, timeout=60, **options)
        return reply["content"], outputs

    def value(self, code):
        reply, outputs = self.run(code)
        assert reply["status"] == "ok", outputs
        return dict(outputs)["execute_result"]["data"]["text/plain"]

    def ask(self, request, *arguments, **options):
        send = getattr(self.client, request)
        return send(*arguments, **options, reply=True, timeout=60)["content"]

    def restart(self, *, now):
        self.manager.restart_kernel(now=now)
        self.client.wait_for_ready(60)


@pytest.fixture
def notebook():
    kernelspec.install()
    opened = Notebook()
    yield opened
    opened.client.stop_channels()
    opened.manager.shutdown_kernel()
