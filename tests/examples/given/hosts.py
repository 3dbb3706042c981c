"""The reader's own project, whose config is config.yaml."""

from pathlib import Path

from tests.tdm.project import write_project

write_project(Path())
