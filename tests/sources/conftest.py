from tests.support.places import bucket, place, s3_server  # noqa: F401
