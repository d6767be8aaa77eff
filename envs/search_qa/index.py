"""BM25 search of a local corpus, with Tantivy.

The index is built once, in the cache folder. Every process maps the same files into memory, so the actors share it.
"""

import hashlib
import importlib.metadata
import logging
import shutil
from pathlib import Path

import tantivy
from tqdm import tqdm

from pcsd_jax.envs.search_qa.data import read_passages
from pcsd_jax.envs.text_files import clean_text
from pcsd_jax.errors import UserError, cache_folder, gist
from pcsd_jax.files import staged

MAX_QUERY_TERMS = 256  # Later words of a query are ignored, which bounds the time of a search.
_FORMAT = 1  # Raise this when the schema or the analyser changes, so that old indexes are built again.
_WRITER_BYTES = 256_000_000
_WRITER_THREADS = 2
_DIGEST_FILE = "passages.sha256"

logger = logging.getLogger(__name__)


class PassageIndex:
    """Opens the index of a corpus file, after building it if it is missing or the file has changed."""

    def __init__(self, corpus: Path) -> None:
        self.folder = _index_folder(corpus)
        if not self.folder.is_dir():
            _build_once(corpus, self.folder)
        try:
            index = tantivy.Index.open(str(self.folder))
            index.config_reader(reload_policy="manual")
            self._schema, self._searcher = index.schema, index.searcher()
            self.digest = (self.folder / _DIGEST_FILE).read_text()  # It depends on the passages' texts alone.
        except (OSError, ValueError) as error:
            raise UserError(
                f"Cannot open the search index in {self.folder} ({gist(error)}). Delete that folder to build it again."
            ) from error
        self._analyser = _analyser()

    def search(self, query: str, count: int) -> list[str]:
        """Returns the best `count` passages that share a word with the query. Equal scores keep the corpus's order."""
        # The query is split into words here, so that no character in it is read as query syntax.
        terms = self._analyser.analyze(clean_text(query))[:MAX_QUERY_TERMS]
        any_term = tantivy.Query.boolean_query(
            [(tantivy.Occur.Should, tantivy.Query.term_query(self._schema, "text", term, "freq")) for term in terms]
        )
        hits = self._hits_with_all_ties(any_term, count)
        rows = self._searcher.fast_field_values("row", [address for _, address in hits])
        order = sorted(range(len(hits)), key=lambda hit: (-hits[hit][0], rows[hit]))
        return [self._searcher.doc(hits[hit][1])["text"][0] for hit in order[:count]]

    def check(self) -> None:
        """Makes one search, so that a damaged index is found before a model is loaded."""
        self.search("test", 1)

    def _hits_with_all_ties(self, query: tantivy.Query, count: int) -> list[tuple[float, tantivy.DocAddress]]:
        """Returns at least the best `count` hits, and every hit that ties with the last of them.

        Tantivy's own order of ties, and the last bits of its scores, depend on how its threads divided the corpus.
        """
        limit = 2 * count
        while True:
            found = self._searcher.search(query, limit, count=False).hits
            # Scores that agree to five significant digits count as a tie.
            hits = [(float(f"{score:.5g}"), address) for score, address in found]
            if len(hits) < limit or hits[-1][0] < hits[count - 1][0]:
                return hits
            limit *= 8


def _analyser() -> tantivy.TextAnalyzer:
    """Splits text into English word stems, without case, accents or stop words."""
    builder = tantivy.TextAnalyzerBuilder(tantivy.Tokenizer.simple())
    for step in (
        tantivy.Filter.remove_long(64),
        tantivy.Filter.lowercase(),
        tantivy.Filter.ascii_fold(),
        tantivy.Filter.stopword("english"),
        tantivy.Filter.stemmer("english"),
    ):
        builder = builder.filter(step)
    return builder.build()


def _index_folder(corpus: Path) -> Path:
    """Names a folder for the corpus's path, and in it one for this version of the file.

    The version comes from the file's size and time, because every actor would take minutes to hash a large corpus.
    """
    corpus = corpus.resolve()
    status = corpus.stat()
    name = hashlib.sha256(bytes(corpus)).hexdigest()[:16]
    version = f"{status.st_size}-{status.st_mtime_ns}-{_FORMAT}-{importlib.metadata.version('tantivy')}"
    return cache_folder("search_indexes") / name / version


def _build_once(corpus: Path, folder: Path) -> None:
    try:
        with staged(folder) as draft:
            if not folder.is_dir():  # Another process may have built it while this one waited.
                for outdated in set(folder.parent.iterdir()) - {draft.parent}:  # These index earlier versions.
                    shutil.rmtree(outdated, ignore_errors=True)
                logger.info("Indexing %s into %s. This is done once.", corpus, folder)
                draft.mkdir()
                _write_index(corpus, draft)
    except (OSError, ValueError) as error:  # Tantivy reports a full disk as a ValueError.
        raise UserError(
            f"Cannot write the search index to {folder} ({gist(error)}). "
            "Free some space there, or set XDG_CACHE_HOME to a folder on another disk."
        ) from error


def _write_index(corpus: Path, folder: Path) -> None:
    schema = tantivy.SchemaBuilder()
    schema.add_text_field("text", stored=True, tokenizer_name="english", index_option="freq")
    schema.add_integer_field("row", fast=True)
    index = tantivy.Index(schema.build(), str(folder))
    index.register_tokenizer("english", _analyser())
    writer = index.writer(_WRITER_BYTES, _WRITER_THREADS)
    digest = hashlib.sha256()
    passages = tqdm(read_passages(corpus), desc="Indexing", unit=" passages", delay=2, mininterval=2)
    try:
        for row, passage in enumerate(passages):
            writer.add_document(tantivy.Document(text=passage, row=row))
            digest.update(passage.encode() + b"\0")
        writer.commit()
    finally:
        writer.wait_merging_threads()
    (folder / _DIGEST_FILE).write_text(digest.hexdigest())
