"""A subscriber's account at a mock token server, which rotates tokens as the real ones do."""

import base64
import json
import time

from support import write

HOSTS = ("api.anthropic.com", "platform.claude.com", "claude.ai", "api.openai.com", "auth.openai.com", "chatgpt.com")
COMMANDS = {"claude": ["claude", "-p", "go", "--dangerously-skip-permissions"], "codex": ["codex", "exec", "go"]}
FILES = {"claude": ".claude/.credentials.json", "codex": ".codex/auth.json"}
TOKEN_URLS = {"claude": "https://platform.claude.com/v1/oauth/token", "codex": "https://auth.openai.com/oauth/token"}
MARK = "hunter2"  # in every real token
SCOPES = ["user:inference", "user:profile"]


def web_token(signature, **claims):
    parts = (json.dumps(each).encode() for each in ({"alg": "RS256"}, claims))
    return ".".join([*(base64.urlsafe_b64encode(part).rstrip(b"=").decode() for part in parts), signature])


class Account:
    def __init__(self, agent):
        self.agent, self.count, self.delay, self.asked = agent, 0, 0, []
        self.rotate()

    def rotate(self, lifetime=7200):
        self.count += 1
        self.expires = int(time.time() + lifetime)
        self.access, self.refresh = f"sk-ant-oat01-{MARK}-{self.count}", f"refresh-{MARK}-{self.count}"
        if self.agent == "codex":
            self.access = web_token(f"{MARK}{self.count}", exp=self.expires)
        plan = {"chatgpt_plan_type": "pro", "chatgpt_account_id": "account-1"}
        self.identity = web_token(f"{MARK}id", **{"email": "dev@example.test", "https://api.openai.com/auth": plan})

    def exchange(self, fields):
        self.asked.append(fields)
        if fields.get("refresh_token") != self.refresh and fields.get("code") != "right-code":
            return 400, {"error": "invalid_grant"}
        self.rotate()
        tokens = {"access_token": self.access, "refresh_token": self.refresh, "expires_in": 7200}
        return 200, tokens | ({"id_token": self.identity} if self.agent == "codex" else {"scope": " ".join(SCOPES)})

    def log_in(self, home):
        """As the agent does on the host."""
        if self.agent == "claude":
            tokens = {"accessToken": self.access, "refreshToken": self.refresh, "expiresAt": self.expires * 1000}
            document = {"claudeAiOauth": tokens | {"scopes": SCOPES, "subscriptionType": "max"}}
        else:
            tokens = {"id_token": self.identity, "access_token": self.access, "refresh_token": self.refresh}
            document = {"OPENAI_API_KEY": None, "tokens": tokens | {"account_id": "account-1"}}
            document["last_refresh"] = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        return write(home / FILES[self.agent], json.dumps(document))


def files_with_a_token(*folders):
    files = (file for top in folders for file in top.rglob("*") if file.is_file() and not file.is_symlink())
    return [file for file in files if MARK.encode() in file.read_bytes()]
