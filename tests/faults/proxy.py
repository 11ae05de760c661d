"""A TCP proxy on loopback, between clients and the servers of one cluster, that injects network faults."""

import socket
import threading
import time
from contextlib import suppress

from harness import LOOPBACK
from hybridrec.local.process import find_free_port

BUFFER_BYTES = 2**18
CONNECT_TIMEOUT_SECONDS = 10
REQUEST_DELAY_SECONDS = 3
REQUEST_PROCESSING_SECONDS = 0.2  # how long the server's connection stays open after a delayed request


class FaultProxy:
    """Forwards the connections of each route, and injects faults into whichever comes next.

    Attributes:
        responses_to_truncate: How many of the next responses to cut in half, closing their connections.
        delay_pattern: The next request that contains these bytes reaches the server REQUEST_DELAY_SECONDS
            after its sender was disconnected. It is reset to None once a request has matched.
        target_ports: For each listening port, the port that its new connections are forwarded to.
    """

    def __init__(self):
        self.responses_to_truncate = 0
        self.delay_pattern = None
        self.target_ports = {}
        self._listeners = []
        self._connections = set()

    def add_route(self, target_port, listen_address=None):
        """Forward connections on `listen_address`, or a free port, to `target_port`. Return that port."""
        listener = socket.create_server(listen_address or (LOOPBACK, find_free_port()))
        self._listeners.append(listener)
        port = listener.getsockname()[1]
        self.target_ports[port] = target_port
        _start_thread(self._accept_connections, listener, port)
        return port

    def close(self):
        """Stop listening, and close every connection."""
        for connection in [*self._listeners, *self._connections]:
            self._close_connection(connection)

    def _accept_connections(self, listener, port):
        with suppress(OSError):  # the listener was closed
            while True:
                client, _ = listener.accept()
                _start_thread(self._serve_connection, client, self.target_ports[port])

    def _serve_connection(self, client, target_port):
        try:
            server = socket.create_connection((LOOPBACK, target_port), CONNECT_TIMEOUT_SECONDS)
        except OSError:
            client.close()
            return
        server.settimeout(None)
        for connection in (client, server):  # before either thread can close them
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._connections.add(connection)
        _start_thread(self._forward_responses, client, server)
        self._forward_requests(client, server)

    def _forward_requests(self, client, server):
        with suppress(OSError):
            while data := client.recv(BUFFER_BYTES):
                pattern = self.delay_pattern  # another thread may reset it
                if pattern and pattern in data:
                    self.delay_pattern = None
                    self._close_connection(client)
                    time.sleep(REQUEST_DELAY_SECONDS)
                    server.sendall(data)
                    time.sleep(REQUEST_PROCESSING_SECONDS)
                    break
                server.sendall(data)
        self._close_connection(client)
        self._close_connection(server)

    def _forward_responses(self, client, server):
        with suppress(OSError):
            while data := server.recv(BUFFER_BYTES):
                if self.responses_to_truncate > 0:
                    self.responses_to_truncate -= 1
                    client.sendall(data[: len(data) // 2])
                    break
                client.sendall(data)
        self._close_connection(server)
        self._close_connection(client)

    def _close_connection(self, connection):
        self._connections.discard(connection)
        with suppress(OSError), connection:
            connection.shutdown(socket.SHUT_RDWR)


def _start_thread(function, *arguments):
    threading.Thread(target=function, args=arguments, daemon=True).start()
