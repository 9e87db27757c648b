from aiohttp import web

from proxy.daemon import Daemon


def install(daemon: Daemon, app: web.Application) -> None:
    pass
