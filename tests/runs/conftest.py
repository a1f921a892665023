from tests.support.places import bucket, gs_server, place, s3_server  # noqa: F401
