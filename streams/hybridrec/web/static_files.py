"""Serving the dashboard's files. They hold no data, so they need no key."""

import base64
import hashlib
import re
from functools import partial
from pathlib import Path

from aiohttp import web

STATIC_DIRECTORY = Path(__file__).with_name("static")
INDEX_PATH = STATIC_DIRECTORY / "index.html"
IMPORT_MAP_PATTERN = re.compile(r'<script type="importmap">(.*?)</script>', re.DOTALL)


def add_static_routes(application: web.Application) -> None:
    """Add a route for each file under STATIC_DIRECTORY to `application`. The page itself is at `/`."""
    headers = {
        "Content-Security-Policy": _build_content_security_policy(),
        "X-Content-Type-Options": "nosniff",
        "Cache-Control": "no-cache",
    }
    for file_path in filter(Path.is_file, STATIC_DIRECTORY.rglob("*")):
        relative_path = file_path.relative_to(STATIC_DIRECTORY).as_posix()
        url_path = "/" if file_path == INDEX_PATH else f"/static/{relative_path}"
        application.router.add_get(url_path, partial(_serve_file, file_path, headers))


def _build_content_security_policy() -> str:
    """Return a policy that allows only this host's files, and the page's import map, which must be inline."""
    script_sources = ["'self'"]
    for import_map in IMPORT_MAP_PATTERN.findall(INDEX_PATH.read_text()):
        digest = base64.b64encode(hashlib.sha256(import_map.encode()).digest()).decode()
        script_sources.append(f"'sha256-{digest}'")
    directives = [
        "default-src 'self'",
        f"script-src {' '.join(script_sources)}",
        "base-uri 'none'",
        "form-action 'none'",
        "frame-ancestors 'none'",
    ]
    return "; ".join(directives)


async def _serve_file(path: Path, headers: dict[str, str], _: web.Request) -> web.FileResponse:
    """Respond with the file at `path`."""
    return web.FileResponse(path, headers=headers)
