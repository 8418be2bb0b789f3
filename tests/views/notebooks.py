"""Runs the notebooks. `python -m tests.views.notebooks` stores fresh outputs in them."""

import base64
import io
import os
import tempfile
from pathlib import Path

import nbformat
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient
from PIL import Image

ROOT = Path(__file__).parents[2]
PATHS = sorted((ROOT / "notebooks").glob("*.ipynb"))
_VIEW = "application/vnd.jupyter.widget-view+json"


def execute(notebook):
    """Run `notebook` on this interpreter, over Unix sockets. Widgets are left out, and what they show is kept."""
    with tempfile.TemporaryDirectory() as scratch:
        specs = KernelSpecManager(kernel_dirs=[])
        manager = AsyncKernelManager(transport="ipc", ip=f"{scratch}/kernel", kernel_spec_manager=specs)
        client = NotebookClient(notebook, manager, timeout=240, startup_timeout=200, record_timing=False)
        client.store_widget_state = False
        client.widget_registry.clear()  # nbclient's stand-in for an Output widget can make it miss a cell's reply.
        client.execute(cwd=ROOT / "notebooks", env=os.environ | {"IPYTHONDIR": scratch}, cleanup_kc=True)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if _VIEW not in output.get("data", ())]
    return notebook


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def _store(path):
    """Keep one small copy of each picture, and nothing that names this machine."""
    notebook = execute(nbformat.read(path, 4))
    for data in (output.data for output in outputs(notebook) if "image/png" in output.get("data", ())):
        file = io.BytesIO()
        picture = Image.open(io.BytesIO(base64.b64decode(data["image/png"]))).convert("RGB")
        picture.quantize(256, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE).save(file, "png", optimize=True)
        data["image/png"] = base64.b64encode(file.getvalue()).decode()
        data["text/plain"] = data["text/plain"][:200]
        data.pop("text/html", None)
    notebook.metadata.language_info = {"name": "python"}
    nbformat.write(notebook, path)


if __name__ == "__main__":
    for path in PATHS:
        _store(path)
