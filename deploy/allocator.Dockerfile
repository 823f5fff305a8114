# From the repository's root: docker build -f deploy/allocator.Dockerfile -t vigor-allocator:0.1.0 .
FROM python:3.11-slim-bookworm
# `vigor prepare` runs in this image too, and reading a config needs Jinja.
RUN --mount=type=bind,target=/src \
    pip install --no-cache-dir --constraint /src/constraints.txt "/src[allocator]" jinja2
# A new volume takes the owner of the folder that it is mounted on.
RUN useradd --uid 10001 --user-group --create-home vigor && mkdir /srv/launch && cd /srv \
    && install --directory --owner vigor --group vigor runs weights models kernels \
    launch/redis launch/verifier launch/agents launch/engine launch/allocator launch/trainer
USER 10001
WORKDIR /srv
ENV VIGOR_HOST=0.0.0.0
EXPOSE 8700
ENTRYPOINT ["vigor"]
CMD ["serve", "allocator"]
