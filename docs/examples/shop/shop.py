"""Takes orders. An order, its stock and its event commit together or not at all."""

import os

from fastapi import FastAPI, HTTPException
from pydantic import BaseModel, Field
from sqlalchemy import create_engine, make_url
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

import outbox

engine = create_engine(make_url(os.environ["DATABASE_URL"]).set(drivername="postgresql+psycopg"))
app = FastAPI()


class Base(DeclarativeBase):
    pass


class Stock(Base):
    __tablename__ = "stock"
    product: Mapped[str] = mapped_column(primary_key=True)
    on_hand: Mapped[int]


class Order(Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)
    product: Mapped[str]
    quantity: Mapped[int]


class NewOrder(BaseModel):
    product: str = Field(pattern="^[a-z]{1,40}$")
    quantity: int = Field(gt=0, le=1_000)


class OrderPlaced(NewOrder):
    id: int


outbox.register_schema("order.placed", OrderPlaced)


@app.post("/orders", status_code=201)
def place_order(new: NewOrder) -> OrderPlaced:
    with Session(engine) as session, session.begin():
        order = Order(product=new.product, quantity=new.quantity)
        session.add(order)
        session.flush()
        placed = OrderPlaced(id=order.id, product=order.product, quantity=order.quantity)
        outbox.emit(session, "shop.orders", placed, key=order.id, type="order.placed")

        stock = session.get(Stock, order.product, with_for_update=True)
        if stock is None or stock.on_hand < order.quantity:
            raise HTTPException(409, "Out of stock")  # The order and its event roll back.
        stock.on_hand -= order.quantity
    return placed
