"""Nightly billing that charges each customer once, however often it is started or killed.

export OUTBOX_DATABASE_URL=... PAYMENTS_URL=... PAYMENTS_KEY=...
outbox migrate && psql "$OUTBOX_DATABASE_URL" -f billing.sql
python billing.py            # tonight's run, now
outbox jobs serve billing    # every night
"""

import json
import os
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import Request, urlopen

from sqlalchemy import text

import outbox
from outbox.jobs import InProgressError, Run

DUE = text("SELECT id, cents, due_on FROM customer WHERE due_on <= :day ORDER BY id")
ADVANCE = text("UPDATE customer SET due_on = due_on + interval '1 month' WHERE id = :id")
RECORD = text("INSERT INTO invoice VALUES (:customer, :due_on, :cents, :payment)")
CARD_DECLINED = 402


@outbox.job("billing", cron="0 2 * * *", tz="Europe/Berlin", lease=os.getenv("LEASE", "60s"))
def billing(run: Run):
    for customer in run.session.execute(DUE, {"day": run.slot.date()}).all():
        # Each step commits, so an attempt that takes over starts at the first unbilled customer.
        run.step(customer.id, bill, run, customer)


def bill(run: Run, customer):
    # A kill between the call and the commit repeats the call. The key makes the provider answer
    # with the first payment. It names the period, so it is the same on a later night too.
    payment = charge(customer, key=f"billing-{customer.id}-{customer.due_on}")
    invoice = {
        "customer": customer.id,
        "due_on": customer.due_on,
        "cents": customer.cents,
        "payment": payment,
    }
    run.session.execute(RECORD, invoice)
    run.session.execute(ADVANCE, {"id": customer.id})
    kind = "invoice.paid" if payment else "invoice.declined"
    outbox.emit(run.session, "invoices", invoice, key=customer.id, type=kind)


def charge(customer, key):
    """Return the payment's id, or None if the card was declined."""
    form = {"customer": customer.id, "amount": customer.cents, "currency": "eur"}
    headers = {"Authorization": f"Bearer {os.environ['PAYMENTS_KEY']}", "Idempotency-Key": key}
    request = Request(os.environ["PAYMENTS_URL"], urlencode(form).encode(), headers)
    try:
        with urlopen(request, timeout=30) as response:
            return json.load(response)["id"]
    except HTTPError as error:
        if error.code == CARD_DECLINED:
            return None
        raise


if __name__ == "__main__":
    try:
        billing.run()
        print("Tonight's billing is complete.")
    except InProgressError as error:
        print(error)
