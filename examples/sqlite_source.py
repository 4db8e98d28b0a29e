"""A data source: image files and their classes in an SQLite table.

vitscale pretrain --plugins examples/sqlite_source.py --data.source sqlite --data.train my.db
python examples/sqlite_source.py    # the check, on a database that it makes
"""

import io
import os
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from PIL import Image
from pydantic import Field

import vitscale


@vitscale.register("sqlite")
class SqliteImages(vitscale.DataSource):
    class Settings(vitscale.Section):
        table: str = Field("images", pattern=r"^\w+$")
        """The table, with the columns name, class and content."""

        free = ("table",)  # a resumed run compares the samples themselves

    def __init__(self, paths, data, role):
        super().__init__(paths, data, role)
        if len(paths) != 1 or not Path(paths[0]).is_file():
            raise vitscale.UserError(f"data.{role} must be one SQLite file, not {paths}.")
        self._connections = {}
        self._rows = self._query("SELECT rowid, name, class FROM {} ORDER BY rowid").fetchall()

    def __len__(self):
        return len(self._rows)

    def read(self, sample):
        rowid = self._rows[sample][0]
        return self._query("SELECT content FROM {} WHERE rowid = ?", rowid).fetchone()[0]

    def labels(self):
        return [label for _, _, label in self._rows]

    def key(self, sample):
        return self._rows[sample][1]

    def _query(self, sql, *values):
        if os.getpid() not in self._connections:  # one must not cross the fork of a worker
            self._connections[os.getpid()] = sqlite3.connect(self.paths[0])
        return self._connections[os.getpid()].execute(sql.format(self.settings.table), values)


def write_database(path):
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("CREATE TABLE images (name, class, content)")
        for number in range(60):
            colour, file = ["red", "green", "blue"][number % 3], io.BytesIO()
            Image.new("RGB", (40, 40), colour).rotate(number).save(file, "PNG")
            row = f"{number}.png", colour, file.getvalue()
            database.execute("INSERT INTO images VALUES (?, ?, ?)", row)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        write_database(path := Path(folder, "colours.db"))
        print(vitscale.check_plugin(settings={"data": {"source": "sqlite", "train": path}}))
