"""SQL that sums receipts up. `receipts` is a relation with `destination`, `lanes` and `seqs`."""

__all__ = ["OWN_RECEIPTS", "by_lane", "by_mask", "receipts_of"]


def receipts_of(destination: object) -> str:
    return f"(SELECT * FROM {{schema}}.receipt WHERE destination = {destination}) own"


OWN_RECEIPTS = receipts_of("%(destination)s")


def by_mask(receipts: str) -> str:
    """(destination, lanes, seqs). The masks may overlap."""
    return f"""
    SELECT destination, lanes, range_agg(part) AS seqs
    FROM {receipts}, unnest(seqs) part GROUP BY destination, lanes"""


def by_lane(receipts: str) -> str:
    """(destination, lane, seqs), for the lanes that have dealt with anything."""
    return f"""
    SELECT destination, lane, range_agg(part) AS seqs
    FROM ({by_mask(receipts)}) by_mask, generate_series(0, 31) lane, unnest(seqs) part
    WHERE (lanes >> lane) & 1 = 1
    GROUP BY destination, lane"""
