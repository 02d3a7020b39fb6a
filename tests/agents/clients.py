"""How each client is set up from the page and run without a terminal, and what its model must know of it."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

from tests.agents import recipe

MODULES = Path(os.environ.get("GRAPHTOK_AGENTS", ""), "node_modules").absolute()


class Client:
    """Works in `home`/project. It gets none of this process's variables, and so no key, proxy or setting."""

    variables = ()
    summary_request = None  # words with which it asks the model to compact the conversation

    def __init__(self, home):
        self.home, self.project, self.output = home, home / "project", home / "output"
        self.project.mkdir()

    def start(self, task):
        path = [MODULES / ".bin", Path(shutil.which("node")).parent, "/usr/bin", "/bin"]
        env = {"HOME": self.home, "TMPDIR": self.home, "PATH": ":".join(map(str, path)), "LANG": "C.UTF-8"}
        with self.output.open("ab") as output:
            return subprocess.Popen(
                ["bash", "-ec", self.command(shlex.quote(task))],
                cwd=self.project,
                env=env | dict.fromkeys(["DO_NOT_TRACK", *self.variables], "1"),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                process_group=0,
            )


class ClaudeCode(Client):
    variables = ("DISABLE_AUTOUPDATER", "DISABLE_TELEMETRY", "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC")
    summary_request = "create a detailed summary of"

    def command(self, task):
        return f"{recipe.block('Claude Code').rstrip()} --print {task}"

    def read(self, name):
        return "Bash", {"command": f"cat {name}"}


class Codex(Client):
    summary_request = "CONTEXT CHECKPOINT COMPACTION"

    def command(self, task):
        (self.home / ".codex").mkdir(exist_ok=True)
        (self.home / ".codex/config.toml").write_text(recipe.block("Codex"))
        quiet = "-c check_for_update_on_startup=false -c analytics.enabled=false -c feedback.enabled=false"
        return f"codex exec {quiet} --skip-git-repo-check {task}"

    def read(self, name):
        return "exec_command", {"cmd": f"cat {name}"}


class OpenCode(Client):
    variables = tuple(
        f"OPENCODE_DISABLE_{name}"
        for name in ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")
    )
    summary_request = "Do not mention the summary process"

    def command(self, task):
        (self.project / "opencode.json").write_text(recipe.block("OpenCode"))
        return f"opencode run --pure {task}"

    def read(self, name):
        return "bash", {"command": f"cat {name}", "description": "Shows a file"}


class AiSdk(Client):
    def command(self, task):
        (self.project / "node_modules").symlink_to(MODULES)
        (self.project / "model.mjs").write_text(recipe.block("Vercel's AI SDK"))
        shutil.copy(Path(__file__).with_name("ai_sdk_agent.mjs"), self.project)
        return f"node ai_sdk_agent.mjs {task}"

    def read(self, name):
        return "read", {"path": name}
