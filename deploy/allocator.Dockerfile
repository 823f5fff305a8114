# From the repository's root: docker build -f deploy/allocator.Dockerfile -t vigor-allocator:0.1.0 .
FROM python:3.11-slim-bookworm
RUN --mount=type=bind,target=/src \
    pip install --no-cache-dir --constraint /src/constraints.txt "/src[allocator]"
RUN useradd --uid 10001 --user-group --create-home vigor
USER 10001
ENV VIGOR_HOST=0.0.0.0
EXPOSE 8700
ENTRYPOINT ["vigor"]
CMD ["serve", "allocator"]
