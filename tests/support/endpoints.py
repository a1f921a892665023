"""The environment in which a bucket's client talks to one port on loopback, and to nothing else."""


def s3_settings(port):
    return {
        **dict.fromkeys(("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"), f"http://127.0.0.1:{port}"),
        "AWS_ACCESS_KEY_ID": "tests",
        "AWS_SECRET_ACCESS_KEY": "tests",
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


def gs_settings(port):
    return {"STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{port}"}
