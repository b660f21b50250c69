"""The `cluster` commands."""

import json
from typing import Annotated

import typer

from tunewell.cli import results
from tunewell.cli.common import AsJson, group, report, reporting_errors

app = group("Ray clusters, on Kubernetes or on this machine.")
Name = Annotated[str, typer.Argument(metavar="NAME")]
Namespace = Annotated[str | None, typer.Option(help="Absent: the kubeconfig's.")]
Text = str | None
Texts = list[str] | None


@app.command()
def create(
    name: Name,
    cpu: Annotated[int | None, typer.Option(help="On each node. Absent: 4; or all here.")] = None,
    memory: Annotated[str, typer.Option(help="On each node.")] = "16G",
    gpu: Annotated[int, typer.Option(help="On each node.")] = 0,
    type: Annotated[Text, typer.Option(help="Only nodes with this value of --type-label.")] = None,
    type_label: Annotated[Text, typer.Option(help="Absent: node.kubernetes.io/nodetype.")] = None,
    workers: Annotated[int, typer.Option(help="How many nodes train.")] = 1,
    max_workers: Annotated[int | None, typer.Option(help="Grow to this many on demand.")] = None,
    shared_memory: Annotated[Text, typer.Option(help="Absent: a quarter of --memory.")] = None,
    volume: Annotated[str, typer.Option(help="The claim that holds runs.")] = "tunewell-runs",
    volume_size: Annotated[str, typer.Option(help="If the claim is new.")] = "200Gi",
    storage_class: Annotated[Text, typer.Option(help="If the claim is new.")] = None,
    image: Annotated[Text, typer.Option(help="Built from tunewell's Dockerfile.")] = None,
    namespace: Namespace = None,
    pull_secret: Annotated[Texts, typer.Option(help="A Secret with a registry's login.")] = None,
    service_account: Annotated[Text, typer.Option(help="That of all its pods.")] = None,
    toleration: Annotated[Texts, typer.Option(help="A taint, as in team=ml:NoSchedule.")] = None,
    local: Annotated[bool, typer.Option("--local", help="Start Ray on this machine.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the manifest.")] = False,
    as_json: AsJson = False,
) -> None:
    """Create a cluster."""
    options = {key: value for key, value in locals().items() if key not in ("name", "as_json")}
    with reporting_errors():
        from tunewell import cluster

        created = cluster.create(name, **options)
        report(created, as_json, "manifest" if dry_run else "cluster")


@app.command("list")
def list_clusters(namespace: Namespace = None, as_json: AsJson = False) -> None:
    """List the clusters, and say why one is pending."""
    with reporting_errors():
        from tunewell import cluster

        report(cluster.list(namespace=namespace), as_json, "clusters")


@app.command()
def delete(name: Name, namespace: Namespace = None, as_json: AsJson = False) -> None:
    """Delete a cluster. Its runs save first, and their folders stay."""
    with reporting_errors():
        from tunewell import cluster

        cluster.delete(name, namespace=namespace)
        results.show(
            json.dumps({"name": name, "state": "deleted"}) if as_json else f"Deleted {name}."
        )
