"""Settings from the policies of docs/recipes.md, as the page has them."""

import re

from ruamel.yaml import YAML

from tests.harness import ROOT, settings_for

PAGE = (ROOT / "docs/recipes.md").read_text()


def recipe(title, servers, folder="/srv/notes", **more):
    text = re.search(rf"^## {title}\n.*?```yaml\n(.*?)```", PAGE, re.DOTALL | re.MULTILINE)[1]
    return settings_for(servers=servers, **more) | YAML(typ="safe").load(text.replace("/srv/notes", folder))
