"""Each service declares its own tables here; the migrations create them."""

from sqlalchemy import MetaData

metadata = MetaData()
