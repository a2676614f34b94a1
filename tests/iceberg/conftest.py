import os
from pathlib import Path

import pytest
import yaml
from pyiceberg.catalog import load_catalog

from tests.support.world import World


class Configured(World):
    """A world whose catalog is the one that .pyiceberg.yaml describes with these properties."""

    def __init__(self, root, properties, owner=None):
        self.properties, self.owner = properties, owner
        super().__init__(root)

    def connect(self):
        os.environ["FILL_CATALOG"] = "theirs"
        Path(self.root, ".pyiceberg.yaml").write_text(yaml.safe_dump({"catalog": {"theirs": self.properties}}))
        if not self.owner:
            self.owner = load_catalog("theirs", **self.properties)
            self.owner.create_namespace("default")
        return self.owner

    def ready(self, files=1, **options):
        """Orders, two to a file, and a prepare that gives each the channel `web`."""
        self.orders(*([(2 * file,), (2 * file + 1,)] for file in range(files)), **options)
        self.prepare(set="channel = 'web'", key="order_id")
        return self


@pytest.fixture
def configured(tmp_path):
    os.environ |= {"AWS_CONFIG_FILE": str(tmp_path / "aws"), "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "keys")}
    return lambda properties, owner=None: Configured(tmp_path, properties, owner)


@pytest.fixture
def sqlite(tmp_path):
    return {"uri": f"sqlite:///{tmp_path}/catalog.db", "warehouse": str(tmp_path / "warehouse")}
