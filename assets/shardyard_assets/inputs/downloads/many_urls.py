"""Downloading many small files at once, with a limit on the connections to each host."""

import threading
from collections import defaultdict, deque
from collections.abc import Generator, Iterable
from queue import SimpleQueue
from typing import NamedTuple

from shardyard_assets.inputs.downloads.public_web import PublicWebClient
from shardyard_store.errors import SampleError
from shardyard_store.io.http import Origin
from shardyard_store.io.retry import Budget, GaveUpError, retry

# Most of the web's failures last, and the next build tries the others again.
_BUDGET = Budget(attempts=2, seconds=0, first_pause=0.5, max_retry_after=10)
_WATCH_SECONDS = 0.2


class UrlFailure(NamedTuple):
    reason: str
    transient: bool


Outcome = bytes | UrlFailure


def download_all(
    urls: Iterable[str], client: PublicWebClient, connections: int, per_host: int
) -> Generator[tuple[str, Outcome], None, None]:
    """Yield each URL with its outcome, as they arrive. Hosts take turns, so a slow one stops none.

    At most `connections` files are held in memory.
    """
    waiting: defaultdict[str, deque[str]] = defaultdict(deque)
    for url in urls:
        try:
            waiting[Origin.of(url).host].append(url)
        except ValueError:
            yield url, UrlFailure("it is not a valid HTTP or HTTPS URL", transient=False)
    # A host stands in `turns` once for each further connection that it may have and can use.
    turns = deque(host for n in range(per_host) for host, own in waiting.items() if n < len(own))
    tasks: SimpleQueue[tuple[str, str] | None] = SimpleQueue()
    results: SimpleQueue[tuple[str, str, Outcome] | Exception] = SimpleQueue()
    stop = threading.Event()

    def work() -> None:
        try:
            while task := tasks.get():
                results.put((*task, _download(task[1], client, stop)))
        except Exception as error:
            results.put(error)

    # Daemon threads, because a DNS lookup cannot be interrupted and must not delay an exit.
    threads, running = min(connections, len(turns)), 0
    try:
        for _ in range(threads):
            threading.Thread(target=work, daemon=True).start()
        threading.Thread(target=_watch, args=(client, stop), daemon=True).start()
        while True:
            while turns and running < threads:
                if waiting[host := turns.popleft()]:
                    tasks.put((host, waiting[host].popleft()))
                    running += 1
            if not running:
                return
            if isinstance(result := results.get(), Exception):
                raise result
            host, url, outcome = result
            running -= 1
            turns.append(host)
            yield url, outcome
    finally:
        stop.set()
        client.close()
        for _ in range(threads):
            tasks.put(None)


def _download(url: str, client: PublicWebClient, stop: threading.Event) -> Outcome:
    try:
        return retry(lambda: client.download(url), lambda _: _BUDGET, stop)
    except GaveUpError as error:
        return UrlFailure(str(error.__context__), transient=True)
    except SampleError as error:
        return UrlFailure(str(error).rstrip("."), transient=False)


def _watch(client: PublicWebClient, stop: threading.Event) -> None:
    while not stop.wait(_WATCH_SECONDS):
        client.cut_off_overdue()
