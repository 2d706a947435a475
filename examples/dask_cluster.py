"""Decodes a FASTA file on a Dask cluster, and prints each record's k best scores.

python examples/dask_cluster.py MODEL FASTA [-k K] [--scheduler ADDRESS]
"""

import argparse
from collections import deque
from itertools import islice

from dask.distributed import Client

import kbest
from kbest.io.fasta import read_fasta


def decode_chunk(records, model, k):
    """Runs on a worker, and returns NumPy arrays."""
    results = model.decode_batch([record.sequence for record in records], k, threads=1, on_error="return")
    for record, paths in zip(records, results, strict=True):
        if isinstance(paths, Exception):
            raise ValueError(f"record {record.id}: {paths}")
    return [(record.id, paths.scores, paths.segment_table()) for record, paths in zip(records, results, strict=True)]


def decode_on_cluster(client, model, records, k, chunk_size=500):
    """Yield (id, scores, segment table) in input order, reading only as far ahead as the workers need."""
    client.wait_for_workers(1)
    shared_model = client.submit(lambda: model, pure=False)  # Sent once, and again if its worker fails.
    max_pending = 4 * sum(client.nthreads().values())
    records, pending = iter(records), deque()
    while chunk := tuple(islice(records, chunk_size)):
        pending.append(client.submit(decode_chunk, chunk, shared_model, k, pure=False))
        if len(pending) == max_pending:
            yield from pending.popleft().result()
    while pending:
        yield from pending.popleft().result()


def create_local_client(workers=2):
    """Start worker processes that listen only on the loopback interface."""
    return Client(n_workers=workers, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("fasta")
    parser.add_argument("-k", type=int, default=10)
    parser.add_argument("--scheduler", help="a running cluster's address (default: start local workers)")
    args = parser.parse_args()
    with Client(args.scheduler) if args.scheduler else create_local_client() as client:
        records = (record for record in read_fasta(args.fasta) if record.sequence)
        for name, scores, _ in decode_on_cluster(client, kbest.load(args.model), records, args.k):
            print(name, *scores, sep="\t")
