"""HAProxy and nginx on loopback, in the foreground."""

import socket
from contextlib import contextmanager

from tests.deploy.support.tools import running
from tests.support.cluster import free_port, wait_until

# Without health checks, so that it goes on picking routers that are frozen or gone.
_HAPROXY = """
global
  maxconn 200
  nbthread 1
defaults
  mode tcp
  retries 0
  timeout connect 1s
  timeout client 5m
  timeout server 5m
listen routers
  bind {address}
  balance roundrobin
{servers}
"""

_NGINX = """
daemon off;
master_process off;
pid nginx.pid;
error_log stderr;
events {{}}
http {{
  access_log off;
  client_body_temp_path tmp;
  proxy_temp_path tmp;
  fastcgi_temp_path tmp;
  uwsgi_temp_path tmp;
  scgi_temp_path tmp;
  upstream routers {{ {servers} }}
  server {{
    listen {address} http2 {listen};
    client_max_body_size 0;
    {settings}
    location / {{ {location} }}
  }}
}}
"""


@contextmanager
def haproxy(folder, routers):
    """In TCP mode. Yields its address."""
    address, config = f"127.0.0.1:{free_port()}", folder / "haproxy.cfg"
    servers = "\n".join(f"  server r{n} {each.address}" for n, each in enumerate(routers))
    config.write_text(_HAPROXY.format(address=address, servers=servers))
    with running("haproxy", "-db", "-f", config, log=folder / "haproxy.log") as process:
        yield _listening(process, address)


@contextmanager
def nginx(folder, routers, settings="", location="grpc_pass grpc://routers;", listen=""):
    """As a gRPC proxy. Yields its address."""
    address, config = f"127.0.0.1:{free_port()}", folder / "nginx.conf"
    servers = " ".join(f"server {each.address} max_fails=0;" for each in routers)
    parts = {"settings": settings, "location": location, "listen": listen}
    config.write_text(_NGINX.format(address=address, servers=servers, **parts))
    command = "nginx", "-e", "stderr", "-p", folder, "-c", config
    with running(*command, log=folder / "nginx.log") as process:
        yield _listening(process, address)


def _listening(process, address):
    def accepts():
        assert process.poll() is None, "the proxy has exited"
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", int(address.rpartition(":")[2])))

    wait_until(accepts, "the proxy listens")
    return address
