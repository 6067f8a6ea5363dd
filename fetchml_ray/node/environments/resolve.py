"""From what a job declares to a lock. uv does the resolving."""

from uv import find_uv_bin

from fetchml_ray.content.blobs import BlobStore
from fetchml_ray.content.tree import read_tree, write_tree
from fetchml_ray.node.building import Workshop
from fetchml_ray.node.environments.declare import Declaration
from fetchml_ray.node.environments.lock import Lock
from fetchml_ray.node.facts import Facts


def resolve(shop: Workshop, facts: Facts, store: BlobStore, tree: str, wanted: Declaration) -> Lock:
    python = facts.base_python
    with shop.scratch() as scratch:
        code, extra, answer = scratch / "code", scratch / "with.txt", scratch / "lock.txt"
        write_tree(store, read_tree(store, tree), code)
        extra.write_text("\n".join(wanted.wanted.packages))
        sources = [f"./{wanted.file}"] * bool(wanted.file) + [str(extra)] * bool(
            extra.stat().st_size
        )
        flags = ["--no-header", "--no-annotate", f"--python={python.executable}", f"-o={answer}"]
        failure = "the packages could not be resolved"
        shop.run([find_uv_bin(), "pip", "compile", *flags, *sources], failure, cwd=code, quiet=True)
        pins = answer.read_text().splitlines()
    return Lock(python.version.rpartition(".")[0], [*wanted.options, *pins], wanted.archives)
