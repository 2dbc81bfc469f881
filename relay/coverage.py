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
    WITH mask AS MATERIALIZED ({by_mask(receipts)}
    ), member AS (
        SELECT destination, lane, array_agg(lanes ORDER BY lanes) AS masks
        FROM mask, generate_series(0, 31) lane WHERE (lanes >> lane) & 1 = 1
        GROUP BY destination, lane
    )
    -- Lanes that have the same masks are summed up once.
    SELECT destination, unnest(lanes) AS lane, united.seqs
    FROM (SELECT destination, masks, array_agg(lane) AS lanes FROM member GROUP BY 1, 2) alike
    CROSS JOIN LATERAL (
        SELECT range_agg(part) AS seqs FROM mask, unnest(seqs) part
        WHERE mask.destination = alike.destination AND mask.lanes = ANY (alike.masks)) united"""
